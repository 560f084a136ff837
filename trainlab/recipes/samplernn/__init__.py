"""The recipe for SampleRNN, which generates audio."""
