"""Resumes an answer that an earlier attempt left unfinished.

progress.py and token_ids.py record how far an answer has got. probe.py finds out what an engine can do.
continuation.py builds the requests that might go on from there, resumer.py tries them in turn, and
stitch.py joins the new reply to what the reader already has.
"""
