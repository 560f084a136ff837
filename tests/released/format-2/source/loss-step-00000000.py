# MSELoss()
# reduction = mean

