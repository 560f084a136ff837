# Sequential(
#   (0): Conv1d(1, 2, kernel_size=(3,), stride=(1,), padding=(1,), bias=False)
#   (1): BatchNorm1d(2, eps=1e-05, momentum=0.1, affine=True, bias=True, track_running_stats=True)
#   (2): Dropout(p=0.1, inplace=False)
#   (3): Conv1d(2, 1, kernel_size=(1,), stride=(1,))
# )

