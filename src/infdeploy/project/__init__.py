"""Reads an inventory and its services into what each host should run. Nothing here touches a host."""
