#!lua flags=allow-oom
-- Runs the sweep. Workers call it several times a second, and so do clients that wait for a job.
-- params: worker, if one is calling
-- reply:  1 if work is left for another call
--#include upkeep

local behind = Upkeep.sweep()
local worker = params.worker and Worker.get(params.worker)
if worker then Upkeep.attend(worker) end
return commit() or behind
