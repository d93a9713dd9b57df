"""Memory that ranks share: the driver, handles, address ranges and what is bound to them."""
