"""Hugging Face's `Trainer` for our loaders. Needs the extra `shardify[transformers]`."""

import inspect
import json
import math
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shardify._core.atomic import whole_file
from shardify._core.errors import InputError, require, warn
from shardify._frameworks.trainer_batches import (
    EvaluationBatches,
    ToInputs,
    TrainingBatches,
    model_inputs,
)
from shardify._loading.loader import Loader
from shardify._loading.rows.loader import SamplerLoader

if TYPE_CHECKING:
    import transformers
else:
    transformers = require("transformers", "transformers", "shardify.transformers")

__all__ = ["ShardTrainer"]

_STATE_FILE = "loader_state.json"


class ShardTrainer(transformers.Trainer):
    """A `Trainer` whose `train_dataset` and `eval_dataset` are loaders from `wds_loader`.

    >>> trainer = ShardTrainer(model, args, train_dataset=loader)  # doctest: +SKIP
    >>> trainer.train(resume_from_checkpoint=True)  # doctest: +SKIP

    Checkpoints hold the loader's state, so a resumed run goes on with the next batch, on any number
    of processes, and reads nothing before it. Evaluation counts each sample once. The loaders
    decide the batches' sizes, and the model gets the keys that its `forward` names. Where a batch
    lacks `input_ids`, `attention_mask` or `labels`, its `genes`, `mask` and `label` serve as those.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        *more: Any,
        **options: Any,
    ) -> None:
        if data_collator is not None:
            raise InputError(
                "A loader makes whole batches, so ShardTrainer takes no data_collator. Give "
                "wds_loader collate=Tokens(mlm=0.15), or a transform=."
            )
        super().__init__(model, args, None, *more, **options)
        if self.args.auto_find_batch_size:
            raise InputError("auto_find_batch_size cannot change a loader's batch_size. Drop it.")
        self._progress = _Progress()
        # It goes first, so that the other callbacks see the epoch that it sets.
        self.callback_handler.callbacks.insert(0, self._progress)
        self._resumed_state: Any = None
        self._resumed_steps = 0
        self._evaluation: EvaluationBatches | None = None

    # Training

    def train(self, resume_from_checkpoint: Any = None, *more: Any, **options: Any) -> Any:
        folder = resume_from_checkpoint or None
        if folder is True:
            folder = transformers.trainer_utils.get_last_checkpoint(self.args.output_dir)
            if folder is None:
                raise InputError(
                    f"{self.args.output_dir} has no checkpoint to resume from. For the first run, "
                    "leave resume_from_checkpoint out."
                )
        self._resumed_state, self._resumed_steps = None, 0
        if folder is not None:
            self._resumed_steps = _read_json(Path(folder, "trainer_state.json"))["global_step"]
            if not self.args.ignore_data_skip:
                self._resumed_state = _loader_state(Path(folder))
        return super().train(folder and str(folder), *more, **options)

    def get_train_dataloader(self) -> Any:
        loader = self._checked(self.train_dataset, "train")
        replicas = self._replicas()
        if loader._epochs.world_size != replicas:
            raise InputError(
                f"train_dataset is shared among {loader._epochs.world_size} ranks, and the model "
                f"has {replicas} data-parallel replicas. Give wds_loader world_size={replicas}, "
                "and the number of this process's replica as rank=."
            )
        return TrainingBatches(loader, self._to_inputs(), self._resumed_state)

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """Count the steps from the loader's place, and leave it to `_Progress` to end each epoch.

        As for a data loader without a length, `Trainer` is told that an epoch may last all the run.
        """
        self._progress.batches = dataloader
        accumulation, done = args.gradient_accumulation_steps, self._resumed_steps
        if args.max_steps > 0:
            max_steps = args.max_steps
            epochs = dataloader.epochs_for(max_steps - done, accumulation)
        else:
            max_steps = done + dataloader.steps_until(args.num_train_epochs, accumulation)
            epochs = math.ceil(args.num_train_epochs)
        step_size, longest = self.get_total_train_batch_size(args), max(max_steps, 1)
        return (
            epochs if done < max_steps else 0,
            longest,
            self.num_examples(dataloader),
            max_steps * step_size,
            step_size,
            longest * accumulation,
            max_steps,
        )

    def get_total_train_batch_size(self, args: Any) -> int:
        loader: Any = self.train_dataset
        return loader.batch_size * args.gradient_accumulation_steps * self._replicas()

    def num_examples(self, dataloader: Any) -> int:
        return int(dataloader.loader.summary()["draws"].sum())

    def save_model(self, output_dir: Any = None, *more: Any, **options: Any) -> None:
        """A checkpoint begins with this call, so no finished one lacks the loader's state."""
        super().save_model(output_dir, *more, **options)
        if self.is_in_train and output_dir and self.args.should_save:
            with whole_file(Path(output_dir, _STATE_FILE)) as stream:
                stream.write(json.dumps(self._progress.batches.state).encode())

    # Evaluation

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        loaders: Any = self.eval_dataset
        if isinstance(eval_dataset, str):
            eval_dataset = loaders[eval_dataset]
        return self.get_test_dataloader(loaders if eval_dataset is None else eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        loader = self._checked(test_dataset, "eval")
        return EvaluationBatches(loader, self._to_inputs(), self.accelerator)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        score: Any = self.compute_metrics
        averages = self.args.average_tokens_across_devices
        self._evaluation, self.gather_function = dataloader, dataloader.gather
        # Each rank's loss must be the mean over its own batch.
        self.args.average_tokens_across_devices = False
        if score and self.args.batch_eval_metrics:
            # `Trainer` knows the last batch only of a data loader that accelerate has wrapped.
            self.compute_metrics = lambda batch, **_: score(
                batch, compute_result=dataloader.is_last
            )
        try:
            output = super().evaluation_loop(
                dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
            )
        finally:
            self.compute_metrics, self.args.average_tokens_across_devices = score, averages
            self._evaluation = None
        if output.metrics and f"{metric_key_prefix}_loss" in output.metrics:
            output.metrics[f"{metric_key_prefix}_loss"] = dataloader.mean_loss()
        predictions, labels = dataloader.in_epoch_order([output.predictions, output.label_ids])
        return output._replace(
            predictions=predictions, label_ids=labels, num_samples=dataloader.samples
        )

    def prediction_step(self, model: Any, inputs: Any, *more: Any, **options: Any) -> Any:
        loss, logits, labels = super().prediction_step(model, inputs, *more, **options)
        if loss is not None and self._evaluation is not None:
            self._evaluation.add_loss(loss, inputs.get("labels"))
        return loss, logits, labels

    # Both

    def _checked(self, loader: Any, stage: str) -> Loader:
        if not isinstance(loader, Loader):
            raise InputError(
                f"ShardTrainer's {stage}_dataset must be what wds_loader returns, not "
                f"{type(loader).__name__}."
            )
        if isinstance(loader, SamplerLoader):
            raise InputError(
                "ShardTrainer counts its steps and samples from the loader's plan, and a loader "
                "with batch_sampler= has none. Choose the samples with ratios= or where=."
            )
        option = f"per_device_{stage}_batch_size"
        unset = getattr(transformers.TrainingArguments, option)
        if getattr(self.args, option) not in (unset, loader.batch_size):
            warn(f"{option} is ignored: the loader has batch_size={loader.batch_size}.")
        return loader

    def _replicas(self) -> int:
        """Return the data-parallel size. The processes of one replica must get the same batches."""
        processes = self.get_tp_size() * self.get_cp_size() * self.get_sp_size()
        return self.args.world_size // processes

    def _to_inputs(self) -> ToInputs:
        model = self.accelerator.unwrap_model(self.model, keep_torch_compile=False)
        if hasattr(model, "get_base_model"):  # PEFT's wrappers pass their arguments on.
            model = model.get_base_model()
        names = None
        if self.args.remove_unused_columns:
            names = [*inspect.signature(model.forward).parameters, *self.label_names]
            if self.compute_loss_func or self.label_smoother:
                names.append("labels")
        pad_token = getattr(getattr(model, "config", None), "pad_token_id", None) or 0
        return partial(model_inputs, names=names, pad_token=pad_token)


class _Progress(transformers.TrainerCallback):
    """Keeps `Trainer`'s epochs in step with the loader's."""

    batches: TrainingBatches

    def on_optimizer_step(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self.batches.record_step()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.epoch = self.batches.epochs_done
        control.should_epoch_stop |= not self.batches.left

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self.batches.left and not control.should_training_stop:  # A callback cut it short.
            self.batches.skip_to_next_epoch()


def _loader_state(checkpoint: Path) -> Any:
    if not (checkpoint / _STATE_FILE).exists():
        raise InputError(
            f"{checkpoint} has no {_STATE_FILE}, so ShardTrainer did not save it. To resume its "
            "model on the loader's first epoch, set ignore_data_skip=True."
        )
    return _read_json(checkpoint / _STATE_FILE)


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(
            f"{path} cannot be read ({error}). Resume from another checkpoint."
        ) from error
