import trainlab as tl
