#!lua flags=allow-oom
-- Describes jobs.
-- params: jobs
-- reply:  what `describe` gives for each that exists
local params, guard, reply = import 'base'
local describe = import 'describe'
local commit = import 'dispatch'
local Sweep = import 'sweep'

Sweep.run()
commit()
local found = {}
for _, id in ipairs(params.jobs) do found[#found + 1] = guard(id, describe, id) end
return reply(found)
