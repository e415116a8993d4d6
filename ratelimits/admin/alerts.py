"""Alert rules, alerts and deliveries in the admin."""
