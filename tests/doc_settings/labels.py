import torch
from torch import nn

import trainlab as tl

torch.manual_seed(0)
classes = torch.arange(60) % 3
inputs = 4 * torch.eye(3)[classes] + torch.randn(60, 3) / 2
classes[0] = 1
model = nn.Linear(3, 3)
data = torch.utils.data.TensorDataset(inputs, classes)
run = tl.Trainer(model, nn.CrossEntropyLoss(), torch.optim.Adam(model.parameters(), 0.1), train=data).fit(epochs=8)
