import torch
from torch import nn

import trainlab as tl
