"""The multilayer perceptron behind `NeuralNetClassifier`."""
