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
            FigureCanvas.last_shown = pyplot.figure(number)
            FigureCanvas.last_shown.show()
        pyplot.close("all")


class FigureCanvas(FigureCanvasAgg):
    manager_class = FigureManager
    last_shown: Any = None

    def print_figure(self, *args: Any, **kwargs: Any) -> Any:
        """Saving just after `plt.show()` means the figure that was shown, not a new blank one."""
        is_blank = len(self.figure.get_children()) == 1  # its background
        canvas = self.last_shown.canvas if is_blank and self.last_shown else self
        return FigureCanvasAgg.print_figure(canvas, *args, **kwargs)
