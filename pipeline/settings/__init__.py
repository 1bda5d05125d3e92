"""The settings by section, and the config files and flags that give them."""
