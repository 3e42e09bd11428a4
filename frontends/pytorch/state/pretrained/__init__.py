"""Models of transformers and PEFT, in the files that those libraries read and write."""
