"""The chaos run: many jobs, random faults, and the fabric's promises checked on every job."""
