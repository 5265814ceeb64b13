"""What `bench` makes of its timings: figures, a serving card, and a verdict on another card's claims."""
