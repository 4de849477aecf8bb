from paley.formats.loader import Weights as Weights
