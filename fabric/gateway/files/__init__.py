"""Tenants' files. `store` holds their bytes, and `service` keeps those in step with their records."""
