#!lua flags=allow-oom
-- Runs the sweep. Workers call it several times a second, and so do clients that wait for a job.
-- params: worker, if one is calling
-- reply:  'more' if work is left for another call, else 'done'
local KEY = import 'schema'
local call, params, reply = import 'base'
local sweep_due = import 'sweep_state'
local Worker = import 'workers'

-- In a fleet most calls come just after another's, and find that no job waits.
local worker = params.worker and Worker.get(params.worker)
local drains = worker and (worker.drained or worker.state == 'draining')
if not (sweep_due or drains) and call('EXISTS', KEY.backlog) == 0 then return reply('done') end

local commit = import 'dispatch'
local Sweep = import 'sweep'

local behind = Sweep.run()
if worker and Worker.get(worker.id) then Sweep.revisit(worker) end
return reply((commit() or behind) and 'more' or 'done')
