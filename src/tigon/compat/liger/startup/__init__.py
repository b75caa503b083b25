"""The one module here is also run by its file, when a child process starts."""
