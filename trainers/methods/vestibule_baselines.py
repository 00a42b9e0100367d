"""The baselines of the vestibule paper, trained by its recipe."""

from autoseg.trainers.base import THREE_D, TWO_D
from autoseg.trainers.methods.vestibule_recipe import VestibuleRecipe, VestibuleSettings


class DeepLabV3PlusTrainer(VestibuleRecipe[VestibuleSettings]):
    network_name = "DeepLabV3Plus"
    configurations = TWO_D


class Vestibule2DTrainer(VestibuleRecipe[VestibuleSettings]):
    network_name = "Vestibule2D"
    configurations = TWO_D
    levels = 4


class DSDTrainer(VestibuleRecipe[VestibuleSettings]):
    network_name = "DSD"
    configurations = THREE_D
    levels = 4
