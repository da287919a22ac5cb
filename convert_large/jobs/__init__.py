"""The jobs behind the commands and the library: options in, a report out."""
