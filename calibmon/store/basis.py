"""A baseline with the files that belong to it."""

from dataclasses import dataclass
from pathlib import Path

from calibmon.scoring.sample import Sample
from calibmon.scratch import scratch
from calibmon.serving.novelty import Profile
from calibmon.store.formats import BASELINE_FILE, PROFILE_FILE, SAMPLE_FILE, Baseline, write_json
from calibmon.store.runs import Run


@dataclass(frozen=True)
class Basis:
    baseline: Baseline
    profile: Profile | None
    sample: Sample

    def save(self, folder: Path) -> None:
        write_json(folder / BASELINE_FILE, self.baseline)
        self.sample.save(folder / SAMPLE_FILE)
        if self.profile is not None:
            self.profile.save(folder / PROFILE_FILE)

    @classmethod
    def load(cls, baseline: Baseline, run: Run) -> "Basis":
        names, profile = [column.name for column in baseline.columns], None
        with scratch() as folder:
            if baseline.has_profile:
                profile = Profile.load(run.download(PROFILE_FILE, folder))
            return cls(baseline, profile, Sample.load(run.download(SAMPLE_FILE, folder), names))
