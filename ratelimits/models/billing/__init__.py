"""What a customer has prepaid, what they are billed for, and what they have been told."""
