"""Breaks a copy of the package in one way at a time, and checks that a test notices each.

python stress/mutants.py [NAME ...]

A mutant whose tests need an optional library is not caught unless that is installed.
"""

from __future__ import annotations

import argparse
import compileall
import contextlib
import os
import py_compile
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
TEST_SECONDS = 30  # after which a test fails, unless it has a limit of its own
RUN_SECONDS = 400  # after which pytest is killed, which in itself catches nothing
# Any failing example will do, and looking for the smallest can take minutes.
NO_SHRINKING = """
settings.register_profile("mutants", settings.default, phases=["explicit", "generate"])
settings.load_profile("mutants")
"""


class Mutant(NamedTuple):
    name: str
    file: str  # in dataworkers/
    right: str  # it must occur once there
    wrong: str
    tests: str  # in tests/, with spaces between them


HUGGING_FACE = (
    "torch_layer/test_huggingface.py::test_it_gives_torchs_batches_and_resumes_at_the_exact_one"
)

MUTANTS = [
    # The queue and the pool
    Mutant(
        "queue-holds-one-batch-too-many",
        "engine/prefetch.py",
        "entries - unfinished >= limits.tasks or",
        "entries - unfinished > limits.tasks or",
        "engine/test_order.py::test_one_worker_keeps_exactly_the_stated_batches_ahead_even_across_epochs",
    ),
    Mutant(
        "late-schedule-replaces-a-log",
        "work/tasks.py",
        "code.logs.setdefault(",
        "code.logs.__setitem__(",
        "engine/test_lifetime.py::test_a_dropped_schedule_that_runs_late_does_not_disturb_the_next",
    ),
    Mutant(
        "fetchers-news-cleared-after-the-look",
        "sources/fetcher.py",
        "has_ended = log.retired.issuperset(workers)",
        "self._has_news, has_ended = False, log.retired.issuperset(workers)",
        "engine/test_lifetime.py::"
        "test_a_fetchers_last_worker_may_retire_as_the_schedule_looks_for_the_end",
    ),
    Mutant(
        "fetcher-asked-despite-an-unread-chunk",
        "sources/fetcher.py",
        "unless_unread=not self._keeps_calling",
        "unless_unread=False",
        "engine/test_lifetime.py::"
        "test_rows_that_come_as_a_fetcher_is_asked_leave_its_worker_free_to_transform",
    ),
    Mutant(
        "rest-of-a-join-left-to-workers",
        "work/batches.py",
        "is_over and self.calls_users",
        "is_over",
        "engine/test_lifetime.py::test_a_slow_join_does_not_wait_for_a_fetcher_that_is_blocked",
    ),
    Mutant(
        "python-trusted-that-a-thread-has-ended",
        "environment/threads.py",
        "super().is_alive() or self in _live_threads",
        "super().is_alive()",
        "engine/test_lifetime.py::"
        "test_ctrl_c_in_a_look_at_a_thread_does_not_make_its_worker_pass_for_ended",
    ),
    Mutant(
        "late-schedule-takes-a-fetchers-arrivals",
        "sources/fetcher.py",
        "if pool.is_cancelled:",
        "if False:",
        "engine/test_lifetime.py::test_a_dropped_schedule_that_runs_late_does_not_disturb_the_next",
    ),
    Mutant(
        "late-reader-closes-the-next-epoch",
        "streams/stream.py",
        "latest.run > run",
        "False",
        "engine/test_lifetime.py::test_the_reader_of_an_epoch_that_was_left_does_not_end_the_next",
    ),
    Mutant(
        "late-reader-closes-its-own-epoch",
        "engine/controller.py",
        "stream.is_function and not run.opened",
        "stream.is_function and is_new",
        "engine/test_lifetime.py",
    ),
    Mutant(
        "queue-ignores-byte-bound",
        "engine/prefetch.py",
        " or self.nbytes >= limits.nbytes:",
        ":",
        "engine/test_order.py::test_bytes_are_bounded_and_one_larger_item_still_passes",
    ),
    Mutant(
        "queue-gives-room-to-an-end",
        "engine/prefetch.py",
        "Entry(weight=0, ",
        "Entry(",
        "engine/test_order.py::test_one_worker_keeps_exactly_the_stated_batches_ahead_even_across_epochs",
    ),
    Mutant(
        "queue-saves-producers-position",
        "engine/prefetch.py",
        "entry.progress(position.progress, taken)",
        "entry.progress(position.progress, entry.count)",
        "assembly/test_fast_paths.py::test_gathering_several_batches_at_once_changes_nothing",
    ),
    Mutant(
        "queue-delivers-in-order-of-arrival",
        "indexed/schedule.py",
        "in_order=plan.options.ordered",
        "in_order=False",
        "engine/test_order.py::test_ordered_delivery_waits_for_a_slow_item",
    ),
    Mutant(
        "queue-turns-failure-into-end",
        "engine/prefetch.py",
        "            return Ending(Notes(), failure)\n        if self._pool.starting",
        "            return Ending(Notes(), None)\n        if self._pool.starting",
        "engine/test_errors.py::test_a_failure_never_looks_like_the_end",
    ),
    Mutant(
        "pool-wakes-no-worker-for-a-job",
        "engine/pool.py",
        "else queue.append(job)\n            self._wake_one()\n",
        "else queue.append(job)\n",
        "engine/test_order.py::test_the_smallest_buffer_still_keeps_every_worker_busy",
    ),
    Mutant(
        "pool-wakes-one-worker-at-stop",
        "engine/pool.py",
        "self._wake_one()  # Thousands",
        "# Thousands",
        "engine/test_bounds.py::test_a_stop_of_many_workers_does_not_wait_for_a_stuck_one",
    ),
    Mutant(
        "pool-parked-worker-keeps-its-wake-up",
        "engine/pool.py",
        "self._wake_one()  # It may have been woken",
        "pass  # It may have been woken",
        "tuning/test_tuner.py::test_a_worker_that_is_parked_as_it_is_woken_passes_the_job_on",
    ),
    Mutant(
        "queue-frees-a-loaded-states-list",
        "engine/prefetch.py",
        "if not head.entry.taken:",
        "if False:",
        "splits/test_batched.py::test_a_stream_keeps_its_lists_if_it_restarts_straight_after_a_resume",
    ),
    Mutant(
        "pool-wakes-no-consumer",
        "environment/wakeup.py",
        "in self.copy():",
        "in ():",
        "engine/test_lifetime.py::test_a_stop_wakes_the_consumer_rather_than_leave_it_to_its_timer",
    ),
    # The rest of the engine
    Mutant(
        "engine-shuffles-by-seed-plus-epoch",
        "indexed/schedule.py",
        "Use.ORDER, options.seed, start.began",
        "Use.ORDER, options.seed + start.began, 0",
        "sources/test_shuffle.py::test_the_order_depends_on_the_seed_and_the_epoch_and_not_their_sum",
    ),
    Mutant(
        "engine-recycles-memory-in-use",
        "assembly/memory.py",
        "return np.ndarray(shape, dtype, lease)",
        "return np.ndarray(shape, dtype, block)",
        "assembly/test_ownership.py assembly/test_fast_paths.py",
    ),
    Mutant(
        "engine-keeps-users-buffer",
        "rows/mapping.py",
        "result = snapshot(mapped[key])",
        "result = mapped[key]",
        "assembly/test_ownership.py::test_a_source_may_refill_its_buffer",
    ),
    Mutant(
        "engine-lets-map-change-source",
        "work/user_code.py",
        "item if private or self._map_only_reads else copy_for_map(item)",
        "item",
        "assembly/test_ownership.py assembly/test_copies.py",
    ),
    Mutant(
        "engine-loses-callers-settings",
        "engine/controller.py",
        "        code.settings = new\n",
        "",
        "executors/test_settings.py",
    ),
    Mutant(
        "engine-trusts-replay",
        "streams/log.py",
        "if self._checks.pop(0).value != self._checksum:",
        "if self._checks.pop(0).value is None:",
        "sources/test_replay.py::test_a_file_list_that_gained_a_file_is_refused",
    ),
    Mutant(
        "engine-lets-dropped-loaders-workers-live",
        "engine/controller.py",
        'if hasattr(self, "runner"):',
        "if False:",
        "engine/test_reading.py::test_a_dropped_loaders_pass_is_closed_on_its_thread",
    ),
    Mutant(
        "ctrl-c-keeps-a-schedule-that-it-ended",
        "engine/consumer.py",
        "has ended the schedule.\n                self.controller.pause()\n",
        "has ended the schedule.\n",
        "engine/test_errors.py::test_ctrl_c_in_user_code_with_no_workers_loses_nothing",
    ),
    Mutant(
        "ctrl-c-leaves-a-reader-unstarted",
        "engine/pool.py",
        "    @ctrl_c_deferred()\n    def add_reader(",
        "    def add_reader(",
        "engine/test_interrupts.py::test_workers_that_were_starting_give_every_row_and_then_stop",
    ),
    Mutant(
        "peek-takes-a-streams-batch",
        "engine/peeking.py",
        "peeks=True",
        "peeks=False",
        "test_peek.py::test_a_stream_shows_its_next_batch_and_still_delivers_it",
    ),
    Mutant(
        "peek-skips-too-far",
        "indexed/schedule.py",
        "first + count * _width(options))",
        "first + (count + 1) * _width(options))",
        "test_peek.py::test_any_step_is_the_loops",
    ),
    # The stages of rows
    Mutant(
        "reader-asks-past-a-full-buffer",
        "rows/read_ahead.py",
        "is None and not is_last:",
        "is None:",
        "engine/test_order.py::test_one_worker_keeps_exactly_the_stated_batches_ahead_even_across_epochs",
    ),
    Mutant(
        "reader-loses-rows-of-a-split-that-lags",
        "rows/read_ahead.py",
        "].left_at = self._settled",
        "].left_at = self._next",
        "splits/test_sources.py::test_a_split_that_falls_far_behind_in_a_shared_shard_loses_nothing",
    ),
    Mutant(
        "reader-stops-before-its-last-check",
        "rows/read_ahead.py",
        "max(self._checks) + parts + 1",
        "max(self._checks) + 1",
        "splits/test_pitfalls.py::test_a_resume_checks_a_shard_as_far_as_its_furthest_split_had_come",
    ),
    Mutant(
        "mix-stage-swaps-delivered-rows",
        "indexed/schedule.py",
        "if np.array_equal(last_delivered(cut), delivered))",
        "if cut)",
        "splits/test_growing_mixes.py::test_a_resume_may_add_or_remove_the_next_stage",
    ),
    Mutant(
        "mix-moves-a-stage-that-has-begun",
        "indexed/schedule.py",
        "if step <= now or at <= self.reached}",
        "if step <= now}",
        "splits/test_growing_mixes.py::test_a_resume_may_add_or_remove_the_next_stage",
    ),
    Mutant(
        "stream-bookmark-forgets-draws",
        "streams/log.py",
        " and draws.has_drawn():",
        " and False:",
        "sources/test_replay.py::test_a_stream_with_a_state_resumes_its_global_draws",
    ),
    Mutant(
        "merge-keeps-the-latest-bookmark",
        "state/merge.py",
        "min(bookmarks, key",
        "max(bookmarks, key",
        "sources/test_replay.py::test_a_merged_state_serves_ranks_that_are_far_apart_in_a_stream",
    ),
    Mutant(
        "reader-asks-for-a-window-by-the-record",
        "rows/read_ahead.py",
        "min(for_reserve, reserve - self._pending_records)",
        "1",
        "splits/test_pitfalls.py::test_a_window_is_filled_by_few_requests_however_slowly_its_shards_open",
    ),
    Mutant(
        "reader-takes-rows-for-chunks",
        "rows/read_ahead.py",
        "ahead.records_for(rows) if",
        "rows if",
        "splits/test_pitfalls.py::test_with_no_workers_a_batch_fetches_only_the_chunks_that_it_needs",
    ),
    Mutant(
        "drop-in-misses-a-late-generator",
        "torch/data/marks.py",
        "                use()\n",
        "                pass\n",
        "torch_layer/test_resume.py::test_it_is_exact_from_every_step",
    ),
    Mutant(
        "reader-marks-row-before",
        "rows/reader.py",
        "provenance.key(row), provenance.key_after(row)",
        "provenance.key(row), provenance.key(row)",
        "splits/test_sources.py::test_a_generator_map_filters_and_expands_in_order_across_a_resume",
    ),
    Mutant(
        "reader-forgets-partly-delivered-record",
        "rows/reader.py",
        "if is_done.any() else block",
        "if is_done.all() else block",
        "splits/test_sources.py::test_a_generator_map_filters_and_expands_in_order_across_a_resume",
    ),
    Mutant(
        "reader-trusts-changed-chunk",
        "rows/reader.py",
        " and crc != own:",
        " and False:",
        "sources/test_replay.py::test_a_chunk_that_changed_under_its_delivered_part_is_noticed",
    ),
    Mutant(
        "reader-trusts-number-of-outputs",
        "rows/reader.py",
        "if count and count != len(rows):",
        "if False:",
        "splits/test_resume.py::test_a_map_that_gives_other_samples_is_refused",
    ),
    Mutant(
        "reader-trusts-changed-shard",
        "rows/reading.py",
        "if self.checks[record] != crc:",
        "if False:",
        "splits/test_resume.py::test_a_shard_whose_records_moved_is_refused",
    ),
    Mutant(
        "shuffle-repeats-window-on-resume",
        "rows/shuffle.py",
        'order[saved.get("taken", 0) :]',
        "order[:]",
        "sources/test_shard_files.py::test_it_is_reproducible_and_resumable",
    ),
    Mutant(
        "shuffle-numbers-windows-anew-on-resume",
        "rows/shuffle.py",
        'self._saved.get("number", 0)',
        "0",
        "sources/test_shard_files.py::test_it_is_reproducible_and_resumable",
    ),
    Mutant(
        "shuffle-counts-skips-again-on-resume",
        "rows/shuffle.py",
        "if saved:  #",
        "if False:  #",
        "engine/test_skips.py::test_a_chunk_that_failed_within_a_shuffle_counts_once_across_a_resume",
    ),
    Mutant(
        "notices-shift-marks",
        "rows/notices.py",
        "mark(int(kept[count - 1]) + 1)",
        "mark(count)",
        "splits/test_sources.py::test_a_resume_counts_each_skip_once",
    ),
    Mutant(
        "mixer-counts-tokens-that-are-cut",
        "rows/mixer.py",
        "min(sample.stop - sample.start, self._most_tokens)",
        "sample.stop - sample.start",
        "splits/test_mix.py::test_tokens_that_are_cut_count_for_no_share",
    ),
    Mutant(
        "mixer-saves-no-counts",
        "rows/mixer.py",
        "        totals[taken.source] += taken.counted\n",
        "",
        "splits/test_mix.py::test_a_resume_keeps_the_counts_of_tokens_and_the_pool_of_buckets",
    ),
    Mutant(
        "turns-give-a-split-two-on-resume",
        "rows/turns.py",
        "if split > last]",
        "if split >= last]",
        "sources/test_shard_files.py::test_it_is_reproducible_and_resumable",
    ),
    Mutant(
        "cutter-drops-last-rows",
        "rows/cutter.py",
        'if at_hand < size and (not at_hand or terms.last == "drop"):',
        "if at_hand < size:",
        "engine/test_skips.py::test_damaged_items_are_skipped_listed_and_bounded",
    ),
    Mutant(
        "pack-repeats-start-of-document",
        "rows/pack.py",
        "return sample.steps(sample.start, sample.start + steps)",
        "return sample.steps(0, steps)",
        "batching/test_options.py::test_split_cuts_every_field_alike",
    ),
    Mutant(
        "pack-concat-loses-rest-of-document",
        "rows/pack.py",
        "{-1: sample.steps(stop, sample.stop), **held}",
        "held",
        "batching/test_pack.py::test_concat_pads_only_the_last_row_and_resumes",
    ),
    Mutant(
        "lanes-go-on-in-another-with-no-reset",
        "rows/lanes.py",
        " or row in self.moved)",
        ")",
        "splits/test_sources.py::test_a_sequence_that_moves_to_another_lane_is_reset",
    ),
    Mutant(
        "buckets-save-no-pool",
        "rows/buckets.py",
        "(sample, -1) for sample in samples]",
        "(sample, -1) for sample in samples[1:]]",
        "splits/test_mix.py::test_a_resume_keeps_the_counts_of_tokens_and_the_pool_of_buckets",
    ),
    Mutant(
        "tables-interleave-columns-apart",
        "assembly/table_rows.py",
        ".reshape(parts, length).T.ravel()",
        ".reshape(length, parts).T.ravel()",
        "tables/test_any_table.py::test_every_row_comes_back_once",
    ),
    Mutant(
        "batched-resumes-within-a-group",
        "rows/read_ahead.py",
        "max(start - start % step, self._next)",
        "start",
        "splits/test_batched.py::test_groups_are_the_same_for_any_workers_and_after_a_resume",
    ),
    Mutant(
        "batched-mixes-splits",
        "rows/mapping.py",
        "groups[records[row] % parts]",
        "groups[0]",
        "splits/test_batched.py::test_groups_are_the_same_on_any_ranks",
    ),
    # States, shards and ranks
    Mutant(
        "merge-keeps-one-ranks-turns",
        "state/merge.py",
        'for part in parts for number in part["waiting"]',
        'for number in first["waiting"]',
        "splits/test_resume.py::test_merging_is_pure_and_takes_any_order",
    ),
    Mutant(
        "merge-skips-splits-that-are-behind",
        "rows/progress.py",
        'min(mark["epoch"] for mark in own.values())',
        'max(mark["epoch"] for mark in own.values())',
        "splits/test_resume.py::test_a_rank_whose_new_splits_are_in_different_epochs_finishes_the_earlier",
    ),
    Mutant(
        "migration-loses-shuffle-buffer",
        "state/migrations.py",
        'flat = old["buffer"]',
        "flat = []",
        "splits/test_resume.py::test_merged_states_of_format_1_go_on_with_each_remaining_token_once",
    ),
    Mutant(
        "migration-forgets-partly-delivered-chunk",
        "state/migrations.py",
        'spans in state["parts"]:',
        "spans in ():",
        "test_golden.py::test_a_state_from_another_order_goes_on_with_each_remaining_row_once",
    ),
    Mutant(
        "added-source-has-weight-in-the-past",
        "state/added_sources.py",
        "[0.0] * added",
        "[1.0] * added",
        "splits/test_growing_mixes.py::test_a_resume_may_add_a_source",
    ),
    Mutant(
        "shards-keep-one-order",
        "sources/shard_deal.py",
        "self._key = (options.seed, start.began, self._source)",
        "self._key = (options.seed, 0, self._source)",
        "sources/test_shard_files.py",
    ),
    Mutant(
        "mix-repeats-rows-in-third-stage",
        "indexed/mix_order.py",
        "taken = [sum(pair) for pair in zip(taken, counts, strict=True)]",
        "taken = counts",
        "splits/test_mix.py::test_a_source_goes_on_where_all_earlier_stages_left_it",
    ),
    Mutant(
        "even-passes-filler-for-real-rows",
        "rows/schedule.py",
        "np.full(shape, -1, np.int64)",
        "np.full(shape, 0, np.int64)",
        "splits/test_even.py::test_ranks_make_equal_steps_in_every_epoch",
    ),
    Mutant(
        "even-ends-rank-alone",
        "engine/ranks.py",
        "else share > 0",
        "else batch.rows > 0",
        "splits/test_even.py",
    ),
    Mutant(
        "ranks-compare-no-data",
        "hazards/agreement.py",
        'difference(first["data"], data)',
        "difference(data, data)",
        "ranks/test_agreement.py::test_data_that_differs_by_rank_is_refused",
    ),
    Mutant(
        "ranks-compare-no-step",
        "engine/ranks.py",
        "if in_step else None,",
        "if False else None,",
        "ranks/test_agreement.py::test_a_load_on_one_rank_is_refused",
    ),
    # Tables and series
    Mutant(
        "spans-overlap",
        "sources/shard_deal.py",
        "low + length * (before + own) // parts",
        "low + length * (before + own) // parts + 1",
        "tables/test_large_files.py::test_each_rank_has_a_span_and_names_its_true_rows",
    ),
    Mutant(
        "seek-loses-line-at-sections-start",
        "formats/lines.py",
        "section * SECTION_BYTES - 1)",
        "section * SECTION_BYTES + 1)",
        "tables/test_large_files.py::test_each_rank_has_a_span_and_names_its_true_rows",
    ),
    Mutant(
        "seek-numbers-records-wrongly",
        "formats/lines.py",
        "query.start - int(found[0])",
        "query.start",
        "tables/test_large_files.py::test_a_resume_parses_little_of_what_was_delivered",
    ),
    Mutant(
        "csv-seeks-into-quotes",
        "formats/lines.py",
        "if quoting(data, self.delimiter)[1] is not False:",
        "if True:",
        "tables/test_large_files.py::test_no_cut_falls_within_quotes",
    ),
    Mutant(
        "csv-takes-doubled-quote-for-the-end",
        "formats/lines.py",
        '    data = data.replace(b\'""\', b"")\n',
        "",
        "tables/test_large_files.py::test_no_cut_falls_within_quotes",
    ),
    Mutant(
        "windows-gather-future-too-early",
        "sources/windows.py",
        "gather(rows, self._length, self._horizon",
        "gather(rows, self._length - 1, self._horizon",
        "sources/test_windows.py::test_the_windows_are_those_of_a_plain_loop_on_any_ranks_and_after_a_resume",
    ),
    Mutant(
        "windows-leak-across-a-split",
        "sources/windows.py",
        "starts - lookback, 0)",
        "starts - lookback - 1, 0)",
        "sources/test_windows.py::test_a_split_in_time_keeps_every_window_that_does_not_leak",
    ),
    Mutant(
        "split-gathers-first-parts-rows",
        "sources/split.py",
        "indices + own.start if",
        "indices if",
        "sources/test_split.py::test_a_large_split_has_no_table_and_gathers_what_it_fetches",
    ),
    Mutant(
        "split-parts-a-keys-rows",
        "sources/split.py",
        'np.arange(count) if by is None else _keys(dataset, "by", by)',
        "np.arange(count)",
        "sources/test_split.py::test_the_rows_of_a_key_stay_together",
    ),
    # Calls and back ends
    Mutant(
        "retry-draws-other-numbers",
        "work/user_code.py",
        "                scope.restart_draws()\n",
        "",
        "core/test_retries.py",
    ),
    Mutant(
        "retry-repeats-shards-records",
        "rows/reading.py",
        "wanted[bisect.bisect_left(wanted, found.reached) :]",
        "wanted",
        "core/test_retries.py::test_a_shard_that_keeps_breaking_further_on_is_read_to_its_end",
    ),
    Mutant(
        "async-maps-every-row-as-the-first",
        "work/user_code.py",
        "scope.answers[scope.row].mapped",
        "scope.answers[0].mapped",
        "executors/test_async.py::test_the_batches_are_those_of_ordinary_code",
    ),
    Mutant(
        "cached-items-share-memory",
        "sources/cache_file.py",
        "np.empty(_HEADER.size + size, np.uint8).data",
        'vars(self).setdefault(f"_{place}", np.empty(_HEADER.size + size, np.uint8)).data',
        "sources/test_cached.py",
    ),
    Mutant(
        "cached-repeats-draws-unrefused",
        "sources/cached.py",
        "scope.has_drawn and not had_drawn:",
        "scope.has_drawn and scope.epoch:",
        "sources/test_cached.py",
    ),
    Mutant(
        "fork-shares-a-files-position",
        "environment/descriptors.py",
        "    os.dup2(own, file.descriptor, os.get_inheritable(file.descriptor))\n",
        "",
        "hazards/test_conformance.py",
    ),
    Mutant(
        "fork-keeps-its-connections",
        "environment/descriptors.py",
        "        dead_end.replace(descriptor)\n",
        "        pass\n",
        "hazards/test_conformance.py",
    ),
    Mutant(
        "worker-hides-its-changes",
        "executors/guard.py",
        "return self._watch.change()",
        "return None",
        "hazards/test_conformance.py",
    ),
    Mutant(
        "workers-start-cuda-alike",
        "executors/host.py",
        "guard is not None and _has_started_cuda()",
        "False",
        "frameworks/test_mock_cuda.py",
    ),
    Mutant(
        "held-generators-are-cloned",
        "environment/seeding.py",
        "            generators.seed(generator, _seeds(own_key)[0])\n",
        "",
        "hazards/test_conformance.py",
    ),
    Mutant(
        "loops-changes-are-missed",
        "engine/controller.py",
        "            self.follow_changes(thorough=True)\n",
        "",
        "hazards/test_conformance.py",
    ),
    Mutant(
        "fork-shares-batches-with-child",
        "executors/arena.py",
        "        block.make_private(content)\n",
        "",
        "executors/test_fork.py executors/test_process.py",
    ),
    # The drop-in
    Mutant(
        "drop-in-seeds-numpy-alike",
        "torch/internals.py",
        "_generate_state(base_seed, worker_id)",
        "_generate_state(base_seed, 0)",
        "torch_layer/test_same_bytes.py",
    ),
    Mutant(
        "drop-in-marks-no-draws",
        "torch/data/worker.py",
        "if snapshot.draws or self._snapshotter.stateful else None",
        "if self._snapshotter.stateful else None",
        "torch_layer/test_resume.py",
    ),
    Mutant(
        "accelerate-refetches-with-later-draws",
        "torch/data/huggingface/wrappers.py",
        "            generators.write(generators.GLOBALS, loaded.position.draws)\n",
        "",
        f"{HUGGING_FACE}[accelerate-1]",
    ),
    Mutant(
        "trainer-saves-past-unused-batches",
        "torch/data/huggingface/trainer.py",
        "earlier[1] if earlier and earlier[0] == trainer.state.global_step else loader.place()",
        "loader.place()",
        f"{HUGGING_FACE}[trainer-1]",
    ),
    # Formats
    Mutant(
        "jsonl-loses-unended-line",
        "formats/json_lines.py",
        "values = _parse_with_care(line)",
        "values = _parse_with_care(line)[:0]",
        "formats/test_json_lines.py",
    ),
    Mutant(
        "tar-joins-samples-across-folders",
        "formats/tar_samples.py",
        'key != sample["__key__"]:',
        'key.rpartition("/")[2] != sample["__key__"].rpartition("/")[2]:',
        "formats/test_tar_samples.py",
    ),
    Mutant(
        "parquet-accepts-short-row-group",
        "formats/parquet_rows.py",
        "if first != end:",
        "if first > end:",
        "formats/test_parquet_rows.py",
    ),
    Mutant(
        "compression-accepts-truncation",
        "formats/compression.py",
        'raise damaged(name, f"it ends in the middle of its {kind} data")',
        "return 0",
        "formats/test_files.py",
    ),
    Mutant(
        "http-splices-replaced-file",
        "formats/remote.py",
        "((self._size, size), (self._version, version))",
        "((self._size, size),)",
        "formats/test_web.py",
    ),
    Mutant(
        "glob-takes-lost-folder-for-empty",
        "formats/listing.py",
        "_search(names_in, folder + name, rest, is_listed=True)",
        "_search(names_in, folder + name, rest, is_listed=False)",
        "formats/test_stores.py formats/test_web.py",
    ),
    # Images and hazards
    Mutant(
        "images-flip-by-global-generator",
        "images/transforms.py",
        "generator.random() < 0.5",
        "np.random.random() < 0.5",
        "images/test_transforms.py",
    ),
    Mutant(
        "images-flip-upside-down",
        "images/transforms.py",
        "cv2.flip(pixels, 1)",
        "cv2.flip(pixels, 0)",
        "images/test_transforms.py",
    ),
    Mutant(
        "hazards-miss-split-in-batch-sampler",
        "hazards/ranks.py",
        "(dataset|sampler|batch_sampler)",
        "(dataset|sampler)",
        "hazards/test_ranks.py",
    ),
]


class Copy:
    """The package and its tests, in a folder where they can be changed."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        for name in ("dataworkers", "tests", "scripts"):
            shutil.copytree(
                ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__")
            )
        shutil.copy(ROOT / "pyproject.toml", folder)
        with (folder / "tests" / "conftest.py").open("a") as conftest:
            conftest.write(NO_SHRINKING)
        compileall.compile_dir(folder / "dataworkers", quiet=1)  # even if imports save no bytecode
        # This comes before an installed package, in the tests' own subprocesses too.
        self._environment = os.environ | {"PYTHONPATH": str(folder)}
        command = [sys.executable, "-P", "-c", "import dataworkers; print(dataworkers.__file__)"]
        imported = subprocess.check_output(command, env=self._environment, text=True).strip()
        if not Path(imported).is_relative_to(folder):
            sys.exit(f"{imported} is imported in place of the copy, so no mutant would be tested")

    @contextlib.contextmanager
    def broken_by(self, mutant: Mutant) -> Iterator[None]:
        path = self._folder / "dataworkers" / mutant.file
        text = path.read_text()
        if text.count(mutant.right) != 1:
            sys.exit(f"{mutant.file} has changed; update the mutant {mutant.name}")
        _rewrite(path, text.replace(mutant.right, mutant.wrong))
        try:
            yield
        finally:
            _rewrite(path, text)

    def run(self, *tests: str) -> tuple[int | None, str | None]:
        """pytest's exit status, or None if it had to be killed, and the first test that failed."""
        options = ["--thorough", "-xv", "--tb=no", f"--timeout={TEST_SECONDS}"]
        command = [sys.executable, "-m", "pytest", *options]
        # Not a pipe, which a worker that outlived its test would keep open.
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                [*command, *tests],
                cwd=self._folder,
                env=self._environment,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
            try:
                status = process.wait(RUN_SECONDS)
            except subprocess.TimeoutExpired:
                status = None
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
            output.seek(0)
            failure = re.search(r"^(tests/\S+::.+) (?:FAILED|ERROR)\b", output.read(), re.M)
        return status, failure and failure[1]


def _rewrite(path: Path, text: str) -> None:
    """Python would go on using the old bytecode, if the size and the second were the same."""
    path.write_text(text)
    py_compile.compile(str(path), doraise=True)


def verdict(copy: Copy, mutant: Mutant) -> tuple[bool, str]:
    """Whether it is caught, and by which test or why not."""
    with copy.broken_by(mutant):
        status, test = copy.run(*(f"tests/{name}" for name in mutant.tests.split()))
    if test is None:
        reasons = {0: "no test failed", None: "pytest hung, but no test timed out"}
        return False, reasons.get(status, f"pytest ended with status {status}, but no test failed")
    if copy.run(test) != (0, None):
        return False, f"{test} fails without the mutant too"
    return True, test


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", help="of mutants, or their beginnings, such as mix")
    names = tuple(parser.parse_args().names) or ("",)
    for name in names:
        if not any(mutant.name.startswith(name) for mutant in MUTANTS):
            known = "\n".join(mutant.name for mutant in MUTANTS)
            parser.error(f"no mutant's name begins with {name!r}; choose from\n{known}")
    chosen = [mutant for mutant in MUTANTS if mutant.name.startswith(names)]
    caught = 0
    with tempfile.TemporaryDirectory() as folder:
        copy = Copy(Path(folder).resolve())
        for mutant in chosen:
            began = time.monotonic()
            is_caught, detail = verdict(copy, mutant)
            caught += is_caught
            detail = detail if is_caught else f"NOT CAUGHT: {detail}"
            print(f"{mutant.name} ({time.monotonic() - began:.0f} s): {detail}", flush=True)
    print(f"{caught} of {len(chosen)} caught")
    sys.exit(caught < len(chosen))


if __name__ == "__main__":
    main()
