"""The model's thread and the one generation loop, under the command line, the API and the server."""
