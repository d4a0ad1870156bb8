"""Read and write table files: delimited text, workbooks, Parquet, SPSS, Stata and SAS transport."""
