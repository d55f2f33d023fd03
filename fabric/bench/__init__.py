"""The load generator behind `fabric bench`."""
