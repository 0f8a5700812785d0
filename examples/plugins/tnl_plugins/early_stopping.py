"""A callback: `callbacks.classes=[tnl_plugins.early_stopping.EarlyStopping] callbacks.options.patience=5`."""

from dataclasses import dataclass

from tnl.common.options import NOT_NEGATIVE, POSITIVE, option
from tnl.training.callbacks.base import Callback


class EarlyStopping(Callback):
    """Ends the run once its validation loss has stopped falling."""

    @dataclass
    class Options:
        patience: int = option(3, "This many validations in a row without a gain end the run", POSITIVE)
        least_gain: float = option(0.0, "A smaller fall of the validation loss is no gain", NOT_NEGATIVE)

    def after_step(self, step, metrics):
        if "val_loss" not in metrics:
            return None
        state = self.state
        if not state or metrics["val_loss"] < state["best"] - self.options.least_gain:
            state.update(best=metrics["val_loss"], without_gain=0)
        else:
            state["without_gain"] += 1
        self.run.should_finish |= state["without_gain"] >= self.options.patience
        return {"best_val_loss": state["best"]}
