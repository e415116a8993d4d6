"""The admin. Importing a module registers its pages."""
