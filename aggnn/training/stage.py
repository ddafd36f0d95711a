"""The training loop of one stage: epochs, validation, checkpoints and interruption."""

import logging
import math
import time
from collections.abc import Callable

from aggnn.errors import InputError, NonFiniteError, TrainingInterruptedError
from aggnn.run.directory import CHECKPOINT_FILE
from aggnn.runtime import distributed
from aggnn.runtime.prefetch import track_progress
from aggnn.training.checkpoint import Checkpoint, load_optimizer_state, write_checkpoint
from aggnn.training.plan import TrainingPlan
from aggnn.training.signals import SignalHandler
from aggnn.training.summary_writer import ScalarWriter
from aggnn.training.trainer import Trainer

ValidationFunction = Callable[[], tuple[float, dict[str, float]]]  # returns the selection score and metrics to log

_MAX_SKIPPED_STEPS = 20  # consecutive ones; the fp16 loss scale needs a few to converge
_LOG_INTERVAL = 10

logger = logging.getLogger("aggnn")


class StageRunner:
    """Trains one stage of `plan` with `trainer`, from `checkpoint` to the last step or until `signals` has one."""

    def __init__(self, plan: TrainingPlan, trainer: Trainer, signals: SignalHandler, checkpoint: Checkpoint) -> None:
        self.run, self.trainer, self.signals, self.progress = plan.run, trainer, signals, checkpoint.progress
        self.model, self.scaler = trainer.criterion.model, trainer.accelerator.scaler
        self.writer = ScalarWriter(self.run.directory / "tensorboard" / self.progress.stage)
        self._tolerance = _compute_score_tolerance(plan, self.progress.stage) if trainer.damped_views else 0.0
        self._skipped_count = 0  # consecutive steps
        self._is_loss_finite = True  # in the last step; otherwise the current weights are not saved
        self._last_save_time = time.monotonic()
        load_optimizer_state(trainer.optimizer, checkpoint.optimizer_state)
        if self.scaler is not None and self.progress.scaler:
            self.scaler.load_state_dict(self.progress.scaler)

    def run_stage(self, validate: ValidationFunction) -> None:
        """Train the remaining epochs, and store the weights that `validate` scores highest in the run directory.

        Raises:
            NonFiniteError: Training diverged. The last finite checkpoint is preserved.
            TrainingInterruptedError: A signal arrived. A checkpoint is saved first.
        """
        progress, trainer = self.progress, self.trainer
        if not progress.step:
            if trainer.damped_views and progress.best_score is None:  # the initial weights are a candidate too
                self._validate_weights(validate, {}, time.monotonic())
            self._save_checkpoint()
        try:
            while progress.validated_step < trainer.total_steps:
                start_time, losses = time.monotonic(), {}
                if progress.step % trainer.steps_per_epoch or progress.step == progress.validated_step:
                    losses = self._train_epoch()
                if self._is_loss_finite:
                    self._validate_weights(validate, losses, start_time)
                elif progress.step == trainer.total_steps:
                    raise self._create_divergence_error()
                progress.validated_step = progress.step
                self._save_checkpoint()
        except NonFiniteError:
            raise
        except (TrainingInterruptedError, InputError):  # for example, an image that cannot be decoded
            self._save_checkpoint()
            raise
        if trainer.damped_views and not progress.best_step:
            logger.info("%s: no epoch was clearly better on validation; keeping the initial weights", progress.stage)
        distributed.wait_for_all_ranks()

    def _train_epoch(self) -> dict[str, float]:
        """Train the remaining steps of the current epoch, and return their mean losses."""
        progress, trainer = self.progress, self.trainer
        start, epoch = progress.step, progress.step // trainer.steps_per_epoch + 1
        stop, title = epoch * trainer.steps_per_epoch, self._format_epoch(epoch)
        sums, applied_count = dict[str, float](), 0
        trainer.criterion.train()
        with self.signals.defer_signals():
            for shard in track_progress(trainer.load_shards(start, stop), title, stop - start):
                losses, is_applied = trainer.train_step(progress.step, shard)
                progress.step += 1
                self._is_loss_finite = all(map(math.isfinite, losses.values()))
                self._skipped_count = 0 if is_applied else self._skipped_count + 1
                if self._skipped_count >= min(_MAX_SKIPPED_STEPS, trainer.total_steps):
                    raise self._create_divergence_error()
                if is_applied:
                    applied_count += 1
                    sums = {name: sums.get(name, 0) + loss for name, loss in losses.items()}
                if progress.step % _LOG_INTERVAL == 1:
                    self.writer.add_scalars("loss", losses, progress.step)
                    learning_rate = trainer.get_learning_rate(progress.step - 1)
                    self.writer.add_scalars("optimizer", {"learning rate": learning_rate}, progress.step)
                if distributed.is_set_on_any_rank(bool(self.signals.signal_number), self.model.device):
                    raise self.signals.create_error()
                if time.monotonic() - self._last_save_time >= 60 * self.model.settings.checkpoint_minutes:
                    self._save_checkpoint()
        if self.signals.signal_number:
            raise self.signals.create_error()
        if skipped_count := stop - start - applied_count:
            logger.warning("%s: skipped %d updates whose gradient was not finite", title, skipped_count)
        return {name: total / applied_count for name, total in sums.items()}

    def _validate_weights(self, validate: ValidationFunction, losses: dict[str, float], start_time: float) -> None:
        """Store the weights if `validate` scores them best so far, and log `losses` and the time since `start_time`."""
        progress, has_new_weights = self.progress, self.trainer.has_new_weights
        try:
            score, metrics = validate()
        except NonFiniteError:
            raise self._create_divergence_error() from None
        # Within the tolerance, fine-tuning prefers later weights if some are new, and the initial ones otherwise.
        bonus = self._tolerance if has_new_weights else 0.0
        if is_best := progress.best_score is None or score + bonus >= progress.best_score:
            if not distributed.get_rank():
                self.run.write_weights(self.model, progress.stage)
            margin = 0.0 if has_new_weights or progress.step else self._tolerance
            progress.best_step, progress.best_score = progress.step, max(score + margin, progress.best_score or 0.0)
        self.writer.add_scalars("validation", metrics, progress.step)
        logged = ({"loss": sum(losses.values())} if losses else {}) | metrics
        summary = ", ".join(f"{name} {value:.4g}" for name, value in logged.items())
        title = self._format_epoch(progress.step // self.trainer.steps_per_epoch)
        logger.info("%s: %s (%.0f s%s)", title, summary, time.monotonic() - start_time, ", best so far" * is_best)

    def _save_checkpoint(self) -> None:
        """Write the checkpoint on rank 0, unless the last loss was not finite."""
        if self._is_loss_finite and not distributed.get_rank():
            self.progress.scaler = {} if self.scaler is None else self.scaler.state_dict()
            write_checkpoint(self.run.directory / CHECKPOINT_FILE, self.model, self.trainer.optimizer, self.progress)
        self._last_save_time = time.monotonic()

    def _format_epoch(self, epoch: int) -> str:
        return f"{self.progress.stage}, epoch {epoch} of {self.trainer.stage.epochs}"

    def _create_divergence_error(self) -> NonFiniteError:
        stage, has_mixed_precision = self.progress.stage, self.trainer.device_config.precision != "fp32"
        return NonFiniteError(
            f"the {stage} stage's loss or gradient is not finite at step {self.progress.step}; the last finite "
            f"checkpoint is in {self.run.directory}. Lower {stage}_stage.learning_rate in a new run"
            + ", or --resume with --precision fp32"
            * has_mixed_precision
        )


def _compute_score_tolerance(plan: TrainingPlan, stage: str) -> float:
    """Estimate the standard error, in points, of the score difference of two similar models on the validation split."""
    state = plan.run.metadata.fine_tuning
    if state and (state.corrected_classes if stage == "detector" else state.corrected_predicates):
        return math.inf  # neither mAP nor recall rewards the removal of a name, so the last epoch is kept
    return 25 / math.sqrt(sum(len(graph.relations) for graph in plan.val_graphs))
