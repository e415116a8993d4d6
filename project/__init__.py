"""The demo site: a small time zone API with plans, keys and alerts. Run it with `make demo`."""
