#!lua flags=allow-oom
-- Readers catch up from jobs' streams. Each read also joins the job's readers, and says that this
-- one is still there: it puts off cancelling a job for want of one, and the expiry of a finished job.
-- params: inbox (none for a worker that reads what was delivered),
--         reads = {{job, attempt, offset, budget, describe}, ...}
-- reply:  for each, {'missing'}, {'changed'} (the reader's history is not the job's), or
--         {'found', size, head, outcome, {attempt, data, ...}, spec and ms left if described}
--#include output

local budget_left = 1048576

local function read(job, attempt, offset, budget, describe)
  if not job then return { 'missing' } end
  if not Output.agrees(job, attempt, offset) then return { 'changed' } end
  local head, outcome, spec = unpack(call('HMGET', job.key, 'head', 'outcome', describe and 'spec' or ''))
  if params.inbox then
    Output.set_reader(job, params.inbox, true)
    call('HSET', job.key, 'seen', now)
    local at = outcome and now + math.ceil(setting('caller_grace') * 1000) + READER_POLL
    if at and at > call('PEXPIRETIME', job.key) then Job.expire(job, at) end
  end
  local pieces, taken = {}, 0
  if job.size > offset and budget > 0 and budget_left > 0 then pieces, taken = Output.read(job, offset, budget) end
  budget_left = budget_left - taken
  local left = describe and Job.get(job.id).state.submitted + job.spec.timeout - now
  return { 'found', job.size, head, outcome, pieces, spec, left }
end

local replies = {}
for i, wanted in ipairs(params.reads) do replies[i] = read(Job.peek(wanted[1]), unpack(wanted, 2)) end
return replies
