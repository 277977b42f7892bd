! Prints one line for each behaviour, with either standard's directives.
module state
  implicit none
  integer, allocatable :: kept(:)
  !$omp declare target(kept)
  !$acc declare create(kept)
  type box
    integer :: n
    integer, pointer :: items(:)
  end type
contains
  subroutine add(x, amount, extra)
    integer :: x(:), amount, i
    integer, optional :: extra(:)
    !$omp target teams distribute parallel do
    !$acc parallel loop
    do i = 1, size(x)
      x(i) = x(i) + amount
      if (present(extra)) x(i) = x(i) + extra(i)
    end do
  end subroutine

  integer function last_kept()
    !$omp declare target
    !$acc routine seq
    last_kept = kept(size(kept))
  end function
end module

program arrays
  use state
  implicit none
  integer, allocatable, target :: a(:)
  integer, pointer :: p(:)
  type(box) :: b
  integer :: k, n, sizes(3)

  allocate(a(-1:2), source=1)
  !$omp target enter data map(to: a)
  !$acc enter data copyin(a)
  do k = 1, 3
    call add(a, k)
  end do
  call add(a(0:1), 10, [100, 200])
  n = a(0)
  !$omp target exit data map(from: a)
  !$acc exit data copyout(a)
  print '(a, *(1x, i0))', 'shapes', n, a

  !$omp target data map(a)
  !$acc data copy(a)
  do k = 1, 3
    p => a(0:k - 1)
    !$omp target map(from: n)
    !$acc serial copyout(n)
    n = size(p)
    p(n) = -k
    !$acc end serial
    !$omp end target
    sizes(k) = n
  end do
  !$acc end data
  !$omp end target data
  print '(a, *(1x, i0))', 'pointers', sizes, a

  b%n = 2
  allocate(b%items, source=[1, 2])
  !$omp target enter data map(to: b)
  !$omp target enter data map(to: b%items)
  !$acc enter data copyin(b)
  !$acc enter data copyin(b%items)
  !$omp target
  !$acc serial present(b)
  b%items(b%n) = 9
  !$acc end serial
  !$omp end target
  n = b%items(2)
  !$omp target exit data map(from: b%items)
  !$omp target exit data map(from: b)
  !$acc exit data copyout(b%items)
  !$acc exit data copyout(b)
  print '(a, *(1x, i0))', 'components', n, b%items

  do k = 1, 3
    allocate(kept(k), source=10 * k)
    !$omp target enter data map(to: kept)
    !$acc enter data copyin(kept)
    !$omp target map(from: n)
    !$acc serial copyout(n)
    n = last_kept()
    !$acc end serial
    !$omp end target
    !$omp target exit data map(delete: kept)
    !$acc exit data delete(kept)
    deallocate(kept)
    sizes(k) = n
  end do
  print '(a, *(1x, i0))', 'declared', sizes
end program
