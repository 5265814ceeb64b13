"""Whether a model fits a GPU under an engine's flags. Pure: descriptions in, numbers and findings out."""

from infdeploy.sizing.cards import Card, card_for
from infdeploy.sizing.verdict import Fit, check_fit

__all__ = ["Card", "Fit", "card_for", "check_fit"]
