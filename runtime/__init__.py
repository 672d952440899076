"""Opens and runs models: the decoder, checkpoint and bundle formats, engines and sampling."""
