"""The matplotlib backend of a sandbox: `plt.show()` displays the figures and closes them."""

import builtins
from typing import Any

from matplotlib import pyplot
from matplotlib.backend_bases import FigureManagerBase
from matplotlib.backends.backend_agg import FigureCanvasAgg


class FigureManager(FigureManagerBase):
    def show(self) -> None:
        vars(builtins)["display"](self.canvas.figure)

    @classmethod
    def pyplot_show(cls, **_options: Any) -> None:
        for number in pyplot.get_fignums():
            pyplot.figure(number).show()
        pyplot.close("all")


class FigureCanvas(FigureCanvasAgg):
    manager_class = FigureManager
