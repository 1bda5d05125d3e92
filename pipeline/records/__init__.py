"""Settings and stored records, as pydantic models with their migrations."""
