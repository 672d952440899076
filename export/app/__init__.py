"""What an app ships beside the program, for the chat library: the template as data, and an index of the files."""
