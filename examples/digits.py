"""Plot what naive Bayes and a mixture per class learn from handwritten digits.

Usage: python examples/digits.py OUTPUT.png [MNIST.npz]

Without an MNIST file (arrays x and y), the 8 x 8 digits that come with scikit-learn are used.
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_digits

import gapmix as gm


def load_binary_images(mnist_path):
    if mnist_path is None:
        digits = load_digits()
        return digits.images > 7, digits.target
    with np.load(mnist_path) as arrays:
        return arrays["x"][:20_000] > 127, arrays["y"][:20_000]


def plot_image_rows(rows, image_width, output_path):
    """Save a figure with one row of ten images for each item of `rows`. Missing pixels are blue."""
    figure = Figure(figsize=(10, 6), layout="constrained")
    for axes, (title, images) in zip(figure.subplots(len(rows), 10), rows.items(), strict=True):
        for axis, image in zip(axes, images, strict=True):
            axis.imshow(np.reshape(image, (image_width, image_width)), cmap="gray_r", vmin=0, vmax=1)
            axis.set(xticks=[], yticks=[], facecolor="lightskyblue")
        axes[0].set_ylabel(title)
    figure.savefig(output_path)


def main(output_path, mnist_path=None):
    images, labels = load_binary_images(mnist_path)
    pixels = images.reshape(len(images), -1).astype(float)
    n_pixels = pixels.shape[1]
    n_train = len(images) * 4 // 5
    X, y = pixels[:n_train], labels[:n_train]
    X_test, y_test = pixels[n_train:], labels[n_train:]
    naive_bayes = gm.NaiveBayes().fit(X, y)
    mixture = gm.MixtureClassifier(10, random_state=0).fit(X, y)
    print(f"Accuracy: naive Bayes {naive_bayes.score(X_test, y_test):.1%}, mixture {mixture.score(X_test, y_test):.1%}")

    parameters = naive_bayes.parameter_table().filter(level="1")
    pixel_probabilities = np.zeros((10, n_pixels))
    pixel_probabilities[parameters["class"], parameters["column"].cast(int)] = parameters["value"]
    rng = np.random.default_rng(0)
    examples = X_test[[np.argmax(y_test == digit) for digit in range(10)]]
    top_masked = np.where(np.arange(n_pixels) < n_pixels // 2, np.nan, examples)
    randomly_masked = np.where(rng.random(examples.shape) < 0.6, np.nan, examples)
    rows = {
        "P(pixel = 1)": pixel_probabilities,
        "sample": [mixture.sample(1, given={"target": digit})[0, :-1] for digit in range(10)],
        "top masked": top_masked,
        "top imputed": mixture.impute(top_masked),
        "60% masked": randomly_masked,
        "imputed": mixture.impute(randomly_masked),
    }
    plot_image_rows(rows, images.shape[1], output_path)

    # Masking most labels of one digit makes the labeled rows a biased sample.
    biased_labels = np.where((y == 2) & (rng.random(len(y)) < 0.9), np.nan, y)
    print(f"The proportion of 2s is {np.mean(y == 2):.1%}. With 90% of their labels masked, it is estimated as")
    for missing in ("ignorable", "informative"):
        print(f"  {gm.NaiveBayes(missing=missing).fit(X, biased_labels).class_prior_[2]:.1%} if missing is {missing}")


if __name__ == "__main__":
    main(*sys.argv[1:])
