from doc_settings.common import parts

model, loss_fn, optimizer, train_set, valid_set = parts()
