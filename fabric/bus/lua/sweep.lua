#!lua flags=allow-oom
-- Runs the sweep. Workers call it several times a second, and so do clients that wait for a job.
-- params: worker, if one is calling
-- reply:  'more' if work is left for another call, else 'done'
local params, reply = import 'base'
local commit = import 'dispatch'
local Sweep = import 'sweep'
local Worker = import 'workers'

local behind = Sweep.run()
local worker = params.worker and Worker.get(params.worker)
if worker then Sweep.revisit(worker) end
return reply((commit() or behind) and 'more' or 'done')
