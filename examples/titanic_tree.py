"""Fit and print a decision tree that predicts survival on the Titanic.

Usage: python examples/titanic_tree.py titanic.csv

The file is the titanic3 table, with the columns survived, sex, age, sibsp and parch.
"""

import sys

import polars as pl

import gapmix as gm


def main(path):
    table = gm.read_table(path).with_columns(family_size=pl.col("sibsp") + pl.col("parch") + 1)
    tree = gm.DecisionTreeClassifier(max_depth=3, min_samples_leaf=10, random_state=0)
    print(tree.fit(table["sex", "age", "family_size"], table["survived"]))


if __name__ == "__main__":
    main(sys.argv[1])
