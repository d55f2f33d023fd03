#!lua flags=allow-oom
-- Readers catch up from jobs' streams. A read also adds the inbox to the job's readers, and shows that
-- it is still there, which puts off both cancelling an unread job and the expiry of a finished one.
-- params: inbox (none for a read that only looks), reads (each a `Position`)
-- reply:  for each, {'missing'}, {'changed'} (the reader holds bytes that are not the job's), or
--         {'found', size, head, outcome, entries of its stream, spec and ms left if `describe`}
local CONST = import 'schema'
local call, params, guard, reply = import 'base'
local now = import 'clock'
local Job = import 'jobs'
local Journal = import 'journal'
local set_reader = import 'readers'
local setting = import 'settings'

local budget_left = 1048576 -- bytes, for the whole call

-- Whether the job's output starts with what a reader has: `offset` bytes, the last from `attempt`.
-- The reader may be ahead of a server that lost writes, as long as that attempt is there to repeat them.
local function same_history(job, attempt, offset)
  if offset == 0 or attempt == job.attempt then return true end
  if job.size == 0 and Job.get(job.id).state.code then return true end -- only its error is left to read
  local entry = call('XRANGE', Job.stream(job), string.format('%d', offset), '+', 'COUNT', 1)[1]
  return entry ~= nil and entry[2][1] == attempt
end

-- The entries that hold about `budget` bytes after `offset`.
local function read_output(job, offset, budget)
  local from = string.format('%d', offset + 1)
  local entries = call('XRANGE', Job.stream(job), from, string.format('%d', offset + budget))
  if #entries == 0 then entries = call('XRANGE', Job.stream(job), from, '+', 'COUNT', 1) end
  budget_left = budget_left - (tonumber(string.match(entries[#entries][1], '%d+')) - offset)
  return entries
end

local function read(id, position)
  local offset, budget = position[CONST.Position.offset], position[CONST.Position.budget]
  local describe = position[CONST.Position.describe]
  local job = Job.peek(id)
  if not job then return nil end
  if not same_history(job, position[CONST.Position.attempt], offset) then return { 'changed' } end
  local head, outcome, compact_outcome, spec =
    unpack(call('HMGET', job.key, 'head', 'outcome', 'compact_outcome', describe and 'spec' or ''))
  if params.inbox then
    set_reader(job, params.inbox, true)
    call('HSET', job.key, 'seen', now)
    local expiry = outcome and now + math.ceil(setting('caller_grace') * 1000) + CONST.READER_POLL
    if expiry and expiry > call('PEXPIRETIME', job.key) then Job.expire(id, expiry) end
  end
  local entries = {}
  if budget > 0 and budget_left > 0 then
    local needs_journal = position[CONST.Position.behind] and job.compact and offset + budget > job.size
    if needs_journal and job.attempt ~= '' then guard(nil, Journal.fold, job) end
    if job.size > offset then entries = read_output(job, offset, budget) end
  end
  local time_left = describe and Job.get(id).state.submitted + job.spec.timeout - now
  return { 'found', job.size, head, compact_outcome or outcome, entries, spec, time_left }
end

local replies = {}
for i, position in ipairs(params.reads) do
  local id = position[CONST.Position.job]
  replies[i] = guard(id, read, id, position) or { 'missing' }
end
return reply(replies)
