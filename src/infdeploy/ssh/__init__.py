"""Connects to hosts with Fabric, and keeps one channel to each."""
