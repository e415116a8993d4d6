"""The dashboard, and the support page for one client."""
