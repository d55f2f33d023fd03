-- A worker's journal holds the newest output of all its compact jobs, one entry for each flush.
-- The worker folds that output into the jobs' own streams every two seconds, and then trims the journal.
--
-- A reader may therefore have more than the job's stream does. So whoever takes a job from its worker, or
-- reads to the end of its stream, first folds the job's part of the journal here.
local CONST, KEY = import 'schema'
local call = import 'base'
local Job = import 'jobs'
local Output = import 'output'

local Journal = {}

-- A worker's flush is fenced as a whole, by its epoch. Once that has moved, the worker must ask again
-- which attempts it has and who reads them.
function Journal.move_epoch(job)
  call('DEL', KEY.epoch .. Job.get(job.id).state.worker)
end

-- Where each attempt's records start in a worker's journal, as { packed, position, packed, position, ... }.
local indexes = {}
local function index_of(worker)
  if indexes[worker] then return indexes[worker] end
  local index = {}
  for _, entry in ipairs(call('XRANGE', KEY.journal .. worker, '-', '+')) do
    for i = 2, #entry[2], 2 do
      local packed, at = entry[2][i], 1
      while at <= #packed do
        local attempt, _, _, _, deltas_size, ids_size, after = struct.unpack(CONST.JOURNAL_RECORD, packed, at)
        local found = index[attempt] or {}
        index[attempt], found[#found + 1], found[#found + 2] = found, packed, at
        at = after + deltas_size + ids_size
      end
    end
  end
  indexes[worker] = index
  return index
end

-- Appends to a running job's stream whatever of its output is only in the journal.
function Journal.fold(job)
  local found = index_of(Job.get(job.id).state.worker)[job.attempt] or {}
  local writes, token_ids, size, tokens = {}, {}, job.size, 0
  local write, write_end = '', nil -- the latest write, which is the base of the next delta
  for i = 1, #found, 2 do
    local packed = found[i]
    local _, offset, count, base_size, deltas_size, ids_size, at =
      struct.unpack(CONST.JOURNAL_RECORD, packed, found[i + 1])
    if base_size == 0 then write, write_end = '', offset end
    local deltas_end, size_before = at + deltas_size, size
    local has_base = write_end == offset -- false if Redis has lost the record before this one
    while has_base and at < deltas_end do
      local prefix, suffix, middle_size, middle = struct.unpack(CONST.JOURNAL_DELTA, packed, at)
      at = middle + middle_size
      write = write:sub(1, prefix) .. packed:sub(middle, at - 1) .. write:sub(#write - suffix + 1)
      if write_end == size then writes[#writes + 1], size = write, size + #write end
      write_end = write_end + #write
    end
    if size > size_before then
      token_ids[#token_ids + 1], tokens = string.sub(packed, deltas_end, deltas_end + ids_size - 1), count
    end
  end
  Output.store(job, size, table.concat(writes), string.format('%d', tokens), table.concat(token_ids))
end

-- How many tokens a running job's attempt has written. Its newest record tells, so this costs far less than a fold.
function Journal.tokens(job)
  local PAGE, key, before = 4, KEY.journal .. job.state.worker, '+'
  repeat
    local entries = call('XREVRANGE', key, before, '-', 'COUNT', PAGE)
    for _, entry in ipairs(entries) do
      for i = 2, #entry[2], 2 do
        local packed = entry[2][i]
        local at = string.find(packed, job.attempt, 1, true) and 1 or math.huge
        while at <= #packed do
          local attempt, _, tokens, _, deltas_size, ids_size, after = struct.unpack(CONST.JOURNAL_RECORD, packed, at)
          if attempt == job.attempt then return math.max(tokens, job.tokens) end
          at = after + deltas_size + ids_size
        end
      end
      before = '(' .. entry[1]
    end
  until #entries < PAGE
  return job.tokens
end

return Journal
