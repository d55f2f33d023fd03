"""Resumes an answer that an earlier attempt left unfinished."""
