"""One module a file format. They may import all of autoseg.volumes but io.py."""
