"""Plans, API keys and endpoint costs in the Django admin, enforced on Redis."""
