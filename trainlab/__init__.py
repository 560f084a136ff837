"""A notebook-first PyTorch training workbench. `__init__.pyi` lists the names, which are imported on first use."""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
