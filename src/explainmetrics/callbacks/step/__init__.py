"""Following the validation step: recording its calls, to find the model, its inputs and the labels of each batch."""
