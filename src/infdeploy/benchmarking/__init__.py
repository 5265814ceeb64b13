"""Turns the timings of `bench` into figures, a serving card, and a verdict on another card's claims."""
