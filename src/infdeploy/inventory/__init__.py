"""Reads Ansible inventories: the machines, their groups and their variables. Jinja is not evaluated here."""

from infdeploy.inventory.loading import load_inventory
from infdeploy.inventory.model import Declaration, Host, Inventory

__all__ = ["Declaration", "Host", "Inventory", "load_inventory"]
